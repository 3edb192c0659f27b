//! Active sets, on which the deprecated collectives run. Each gets a team on first use, which only its PEs make.

use std::collections::BTreeMap;

use farside::Team;
use farside_windows::wording::Count;
use parking_lot::Mutex;

use crate::{call::Call, constants::SHMEM_THREAD_MULTIPLE, library, region};

/// By the set's three numbers, and a tag.
static TEAMS: Mutex<BTreeMap<([i32; 3], u32), &'static Team>> = Mutex::new(BTreeMap::new());

pub fn team(call: Call, set: [i32; 3], sync: *mut i64) -> &'static Team {
    let ([start, log_stride, size], library) = (set, library::get(call));
    let world = &library.world;
    // Threads can use one set at once, with different work arrays. So each array then has a team of its own.
    let tag = (library.thread_level == SHMEM_THREAD_MULTIPLE).then(|| {
        let place = region::locate(call, sync.cast(), 1);
        (place.region.id << 24) ^ (place.offset / 8) as u32
    });
    if set == [0, 0, world.size() as i32] && tag.is_none() {
        return world;
    }
    let key = (set, tag.unwrap_or(0));
    if let Some(team) = TEAMS.lock().get(&key) {
        return team;
    }
    let member = |index: i32| start as usize + ((index as usize) << log_stride);
    if start < 0 || !(0..32).contains(&log_stride) || size < 1 || member(size - 1) >= world.size() {
        call.fail(format_args!(
            "an active set of size {size} from PE {start} with a stride of 2^{log_stride} does not fit in {}",
            Count(world.size(), "PE")
        ));
    }
    let members = Vec::from_iter((0..size).map(member));
    if !members.contains(&world.rank()) {
        call.fail("this PE is not in the active set");
    }
    let team = Box::leak(Box::new(call.check(world.subset(&members, key.1))));
    TEAMS.lock().insert(key, team);
    team
}
