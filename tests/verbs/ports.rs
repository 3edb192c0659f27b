//! Ranks that have two ports to themselves: two devices if the host has them, and else one under two numbers.

use std::fs;

use farside::testing::TestJob;
use farside::{Domain, ErrorKind, Passive, Result, Signal, Signals, Symmetric, WindowOptions};

use crate::fake_device::FAKE;
use crate::fault_injection::{MODIFIED, break_last_connection};
use crate::support::*;

/// Two stripes, of unequal lengths.
const WORDS: usize = (2 << 17) + 5;

/// The packets that each Soft-RoCE device has received.
fn packets() -> Vec<u64> {
    // The kernel caches these for 10 ms.
    std::thread::sleep(std::time::Duration::from_millis(30));
    let mut devices =
        Vec::from_iter(fs::read_dir("/sys/class/infiniband").unwrap().flatten().map(|device| device.path()));
    devices.sort();
    let counts =
        devices.iter().flat_map(|device| fs::read_to_string(device.join("ports/1/hw_counters/rcvd_pkts")));
    counts.map(|count| count.trim().parse().unwrap()).collect()
}

fn on_two_hosts() -> TestJob {
    let fake = if packets().len() == 2 { "" } else { "two-ports" };
    job(2).env(FAKE, fake).env("FARSIDE_INTERFACE", "lo").hosts(&[0, 1])
}

#[test]
fn a_long_transfer_uses_both_ports_and_keeps_its_place_in_order() {
    need_device!();
    on_two_hosts().run(|world| {
        let (window, arrived) = (Symmetric::<u64>::zeroed(world, WORDS + 1)?, Signals::new(world, 1)?);
        let (data, before) = (pattern(1, WORDS), packets());
        if world.rank() == 0 {
            // These wait for a doorbell on the first port, and are then overwritten from the second.
            warm_up(&window, 1)?;
            (0..8).try_for_each(|_| window.put(1, WORDS, &[7]))?;
            window.put(1, 1, &data)?;
            window.put(1, WORDS - 1, &[9])?;
            window.put_signal(1, 0, &[3], &arrived, 0, Signal::Add(1))?;
            let mut back = vec![0; WORDS];
            let work = work_of(world, || window.get(1, 1, &mut back))?;
            assert!(work.reads >= 2 && work.registrations == 2, "{work:?}");
            assert!(back[..WORDS - 2] == data[..WORDS - 2] && back[WORDS - 2..] == [9, data[WORDS - 1]]);
            assert!(packets().iter().zip(before).all(|(after, before)| after - before >= 512));
        } else {
            arrived.wait_until(0, farside::Cmp::Ge, 1)?;
            assert_eq!(read(&window, 1, WORDS - 2, 3)?, [data[WORDS - 3], 9, data[WORDS - 1]]);
        }
        window.barrier()
    });
}

/// Rank 0's link to rank 1 is on the first ports, and that to rank 2 on the second.
fn on_three_hosts() -> TestJob {
    let fake = if packets().len() == 2 { "" } else { "two-ports" };
    job(3).env(FAKE, fake).env("FARSIDE_INTERFACE", "lo").hosts(&[0, 1, 2])
}

#[test]
fn peers_are_spread_over_the_ports_and_their_atomics_come_to_one() {
    need_device!();
    on_three_hosts().run(|world| {
        let (window, arrived) = (Symmetric::<u64>::zeroed(world, WORDS)?, Signals::new(world, 1)?);
        let counted = Passive::<u64>::zeroed(world, 1)?;
        world.barrier()?;
        let added = Symmetric::<u64>::with_options(world, 2, &WindowOptions::new().domain(Domain::Nic))?;
        let (data, times) = (pattern(3, WORDS), 40);
        // Which device takes most of the packets that `body` causes, if there are two.
        let busiest = |body: &dyn Fn() -> Result<()>| {
            let before = packets();
            body()?;
            let grown = Vec::from_iter(packets().iter().zip(before).map(|(after, before)| after - before));
            Result::<_>::Ok((grown.len() == 2).then(|| usize::from(grown[1] > grown[0])))
        };
        if world.rank() == 0 {
            for peer in [1, 2] {
                warm_up(&window, peer)?;
                added.fetch_add(peer, 1, 1)?;
                let puts = || window.put(peer, 0, &data[..50_000]).and_then(|()| window.flush(peer));
                let messages = || (0..times).try_for_each(|_| world.send(peer, 0, &data[..2000]));
                let acknowledged = || messages().and_then(|()| world.receive(peer, 1, &mut [0u8]).map(drop));
                let atomics = || (0..times).try_for_each(|_| added.fetch_add(peer, 1, 1).map(drop));
                assert!(busiest(&puts)?.is_none_or(|device| device == peer - 1));
                assert!(busiest(&acknowledged)?.is_none_or(|device| device == peer - 1));
                assert!(busiest(&atomics)?.is_none_or(|device| device == 0));
                let work = work_of(world, atomics)?;
                assert_eq!([work.atomics, work.sends], [times, 0], "{work:?}");
                // Stripes take the port that the link is not on.
                let before = packets();
                window.put_signal(peer, 0, &data, &arrived, 0, Signal::Add(1))?;
                window.flush(peer)?;
                assert!(packets().iter().zip(before).all(|(after, before)| after - before >= 256));
            }
        } else {
            (0..times).try_for_each(|_| world.receive(0, 0, &mut [0u64; 2000]).map(drop))?;
            world.send(0, 1, &[0u8])?;
            arrived.wait_until(0, farside::Cmp::Ge, 1)?;
            assert!(read(&window, world.rank(), 0, WORDS)? == data);
        }
        world.barrier()?;

        // Ranks 1 and 2 reach rank 0 by different ports. No update is lost, and no unlock overtakes its put.
        for _ in 0..times {
            added.add(0, 0, 1)?;
            counted.lock_exclusive(0, |epoch| {
                let mut count = [0];
                epoch.get(0, &mut count)?;
                epoch.put(0, &[count[0] + 1])
            })?;
        }
        added.barrier()?;
        let mut count = [0];
        counted.lock_shared(0, |epoch| epoch.get(0, &mut count))?;
        assert_eq!([added.load(0, 0)?, count[0]], [3 * times; 2]);
        world.barrier()?;
        if world.rank() == 2 {
            let lock = || counted.lock_exclusive(0, |epoch| epoch.put(0, &[0]));
            assert!(
                (0..5).any(|_| work_of(world, lock).is_ok_and(|work| [work.atomics, work.sends] == [2, 0]))
            );
        }
        // A new window in a known segment needs nothing of its owner, for a lock or for a put.
        let (later, mut owner) = (Passive::<u64>::zeroed(world, 1)?, [std::process::id() as i32]);
        world.broadcast(0, &mut owner)?;
        if world.rank() == 2 {
            while_stopped(owner[0], || later.lock_exclusive(0, |epoch| epoch.put(0, &[5])))?;
        }
        world.barrier()?;
        later.lock_shared(0, |epoch| epoch.get(0, &mut count))?;
        assert_eq!(count, [5]);
        world.barrier()
    });
}

#[test]
fn a_link_that_cannot_use_its_further_port_takes_the_first() {
    need_device!();
    on_three_hosts().env(FAKE, "two-ports-one-cut").run_and_check(
        |world| {
            let window = Symmetric::<u64>::zeroed(world, 3)?;
            (0..3).try_for_each(|peer| window.put(peer, world.rank(), &[1]))?;
            window.barrier()?;
            assert_eq!(read(&window, world.rank(), 0, 3)?, [1; 3]);
            assert!(
                MODIFIED.lock().unwrap().iter().any(|change| change.ah_attr.port_num == 2)
                    || world.rank() == 1
            );
            Ok(())
        },
        |outcome| assert!(outcome.statuses().iter().all(|status| status.success()), "{outcome}"),
    );
}

#[test]
fn a_failure_on_a_further_port_fails_the_peer() {
    need_device!();
    on_two_hosts().keep_going().run_and_check(
        |world| {
            let (window, data) = (Symmetric::<u64>::zeroed(world, WORDS)?, pattern(1, WORDS));
            if world.rank() == 0 {
                warm_up(&window, 1).and_then(|()| window.put(1, 0, &data))?;
                // SAFETY: the connection on the second port has just been used.
                unsafe { break_last_connection() };
                assert_eq!(window.put(1, 0, &data).unwrap_err().kind(), ErrorKind::PeerFailed);
                println!("the put failed");
            }
            assert!(world.barrier().is_err());
            Ok(())
        },
        |outcome| assert!(outcome.output_of(0).contains("the put failed"), "{outcome}"),
    );
}
