//! A mistake on one rank fails the call on all, changes nothing, and leaves the team usable.

use farside::{ErrorKind, Op, Result};

use crate::paths::on_every_path;

type Call<'a> = &'a dyn Fn(&mut [u32]) -> Result<()>;
type WholeCall<'a> = &'a dyn Fn() -> Result<()>;

#[test]
fn one_rank_that_differs_fails_every_rank() {
    use ErrorKind::*;
    on_every_path(5, |world| {
        for len in [5, 100_000] {
            let sum: Call = &|data| world.allreduce(data, Op::Sum);
            let broadcast: Call = &|data| world.broadcast(0, data);
            let gather: Call = &|data| world.gather(0, data).map(drop);
            let alltoall: Call = &|data| world.alltoall(data).map(drop);
            let parts: Call = &|data| world.alltoall_uneven(&[&*data; 5]).map(drop);
            let cases: [(Call, Call, ErrorKind); 13] = [
                (sum, &|data| world.allreduce(data, Op::Max), Mismatch),
                (sum, &|data| world.allreduce(&mut data[1..], Op::Sum), Mismatch),
                (sum, &|data| world.allreduce::<f32>(bytemuck::cast_slice_mut(data), Op::Sum), Mismatch),
                (sum, &|data| world.scan(data, Op::Sum), Mismatch),
                (sum, &|data| world.allreduce(data, Op::Replace), InvalidArgument),
                (broadcast, &|_| world.barrier(), Mismatch),
                (broadcast, &|data| world.broadcast(3, data), Mismatch),
                (broadcast, &|data| world.broadcast(5, data), InvalidRank),
                (gather, &|data| world.gather(0, &data[1..]).map(drop), Mismatch),
                (gather, &|_| world.gather::<u32>(0, &[]).map(drop), Mismatch),
                (alltoall, &|data| world.alltoall(&data[5..]).map(drop), Mismatch),
                (alltoall, &|data| world.alltoall(&data[1..]).map(drop), InvalidArgument),
                (parts, &|data| world.alltoall_uneven(&[&*data; 4]).map(drop), InvalidArgument),
            ];
            for (case, (usual, odd, kind)) in cases.into_iter().enumerate() {
                let mut data = vec![world.rank() as u32; len];
                let (call, kind) = if world.rank() == 3 { (odd, kind) } else { (usual, Mismatch) };
                assert_eq!(call(&mut data).map_err(|error| error.kind()), Err(kind), "case {case}");
                assert!(data.iter().all(|&value| value == world.rank() as u32));
                assert_eq!(world.allreduce_value(1, Op::Sum)?, 5);
            }
        }
        Ok(())
    });
}

#[test]
fn a_mismatch_names_the_call_as_the_program_wrote_it() {
    on_every_path(2, |world| {
        let (data, parts) = (|| vec![1u32; 2], || vec![vec![1u32]; 2]);
        let calls: [(&str, WholeCall); 16] = [
            ("allreduce_value", &|| world.allreduce_value(1, Op::Sum).map(drop)),
            ("start_barrier", &|| world.start_barrier()?.wait()),
            ("start_broadcast", &|| world.start_broadcast(0, data())?.wait().map(drop)),
            ("start_reduce", &|| world.start_reduce(0, data(), Op::Sum)?.wait().map(drop)),
            ("start_allreduce", &|| world.start_allreduce(data(), Op::Sum)?.wait().map(drop)),
            ("start_allreduce_value", &|| world.start_allreduce_value(1, Op::Sum)?.wait().map(drop)),
            ("start_scan", &|| world.start_scan(data(), Op::Sum)?.wait().map(drop)),
            ("start_exclusive_scan", &|| world.start_exclusive_scan(data(), Op::Sum)?.wait().map(drop)),
            ("start_gather", &|| world.start_gather(0, data())?.wait().map(drop)),
            ("start_scatter", &|| world.start_scatter(0, data(), vec![0])?.wait().map(drop)),
            ("start_allgather", &|| world.start_allgather(data())?.wait().map(drop)),
            ("start_alltoall", &|| world.start_alltoall(data())?.wait().map(drop)),
            ("start_gather_uneven", &|| world.start_gather_uneven(0, data())?.wait().map(drop)),
            ("start_scatter_uneven", &|| world.start_scatter_uneven(0, parts())?.wait().map(drop)),
            ("start_allgather_uneven", &|| world.start_allgather_uneven(data())?.wait().map(drop)),
            ("start_alltoall_uneven", &|| world.start_alltoall_uneven(parts())?.wait().map(drop)),
        ];
        for (name, call) in calls {
            if world.rank() == 0 {
                let text = call().unwrap_err().to_string();
                assert!(text.contains(&format!("`{name}`")), "{name}: {text}");
            } else {
                assert_eq!(world.broadcast(1, &mut [0u8]).unwrap_err().kind(), ErrorKind::Mismatch);
            }
        }
        Ok(())
    });
}
