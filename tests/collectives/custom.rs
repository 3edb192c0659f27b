//! Reductions whose operation is a closure.

use std::panic::{AssertUnwindSafe, catch_unwind};

use farside::{ErrorKind, Started, testing};
use num_complex::Complex64;

use crate::{on_every_size, values};

/// Applies one map `x * a + b` after another, which does not commute. The size is no power of two.
fn compose([a, b, count]: [u32; 3], [c, d, more]: [u32; 3]) -> [u32; 3] {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d), count + more]
}

#[test]
fn a_closure_combines_the_ranks_in_their_order() {
    on_every_size(|team| {
        let (rank, last) = (team.rank(), team.size() - 1);
        for len in [0, 1, 1000] {
            let of = |rank| Vec::from_iter(values(rank, len).into_iter().map(|value| [value | 1, value, 1]));
            let below = |end: usize| {
                (0..end).fold(vec![[1, 0, 0]; len], |all, rank| {
                    all.into_iter().zip(of(rank)).map(|(all, next)| compose(all, next)).collect()
                })
            };
            let mut results = [(); 4].map(|()| of(rank));
            team.allreduce_with(&mut results[0], compose)?;
            team.reduce_with(last, &mut results[1], compose)?;
            team.scan_with(&mut results[2], compose)?;
            team.exclusive_scan_with(&mut results[3], [1, 0, 0], compose)?;
            let at_root = if rank == last { below(last + 1) } else { of(rank) };
            assert!(results == [below(last + 1), at_root, below(rank + 1), below(rank)], "{len} elements");

            drop(team.start_allreduce_with(of(rank), compose)?);
            let started = Started::wait_all([
                team.start_allreduce_with(of(rank), compose)?,
                team.start_reduce_with(last, of(rank), compose)?,
                team.start_scan_with(of(rank), compose)?,
                team.start_exclusive_scan_with(of(rank), [1, 0, 0], compose)?,
            ])?;
            assert!(started == results, "{len} elements, started");
        }
        Ok(())
    });
}

#[test]
fn complex_and_overaligned_elements_reduce_in_safe_code() {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(64))]
    struct Line([u64; 8]);

    testing::run(3, |world| {
        let mut product = [Complex64::new(1.0, world.rank() as f64 + 1.0)];
        world.allreduce_with(&mut product, |a, b| a * b)?;
        assert_eq!(product, [Complex64::new(-10.0, 0.0)]);
        let mut lines = vec![Line([world.rank() as u64; 8]); 20_000];
        world.allreduce_with(&mut lines, |a, b| Line(std::array::from_fn(|at| a.0[at] + b.0[at])))?;
        assert!(lines.iter().all(|line| line.0 == [3; 8]));
        Ok(())
    });
}

#[test]
fn an_extreme_comes_with_its_lowest_location_and_passes_over_nan() {
    testing::run(4, |world| {
        let own: &[(f32, u16)] =
            [&[(f32::NAN, 0), (8.0, 9)][..], &[], &[(-1.0, 7), (8.0, 5)], &[(-1.0, 3), (f32::NAN, 1)]]
                [world.rank()];
        assert_eq!(world.min_with_location(own.iter().copied())?, Some((-1.0, 3)));
        assert_eq!(world.max_with_location(own.iter().copied())?, Some((8.0, 5)));
        let (least, greatest) = (
            world.start_min_with_location(own.iter().copied())?,
            world.start_max_with_location(own.iter().copied())?,
        );
        let both = futures::executor::block_on(futures::future::try_join(greatest, least))?;
        assert_eq!(both, (Some((8.0, 5)), Some((-1.0, 3))));
        let nan = world.max_with_location(own.iter().copied().filter(|(value, _)| value.is_nan()))?;
        assert!(nan.is_some_and(|(value, location)| value.is_nan() && location == 0));
        assert_eq!(world.min_with_location(None::<(u8, usize)>)?, None);
        assert_eq!(world.min_with_location((world.rank() == 2).then_some((5u8, 6usize)))?, Some((5, 6)));
        Ok(())
    });
}

#[test]
fn ranks_that_differ_in_the_type_or_the_extreme_all_fail() {
    testing::run(2, |world| {
        let outcomes = match world.rank() {
            0 => [world.allreduce_with(&mut [1u64], |a, _| a), world.min_with_location([(1, 1)]).map(drop)],
            _ => [world.allreduce_with(&mut [1f64], |a, _| a), world.max_with_location([(1, 1)]).map(drop)],
        };
        assert_eq!(outcomes.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::Mismatch; 2]);
        assert_eq!(world.reduce_with(2, &mut [1], |a, _| a).unwrap_err().kind(), ErrorKind::InvalidRank);
        world.barrier()
    });
}

#[test]
fn a_panic_in_the_closure_leaves_no_rank_waiting() {
    for len in [1, 1000] {
        testing::run(4, |world| {
            let (team, rank) = (world.duplicate()?, world.rank());
            let add = move |a: u64, b: u64| if rank == 0 { panic!("on purpose") } else { a + b };
            let mut data = vec![1; len];
            match catch_unwind(AssertUnwindSafe(|| team.allreduce_with(&mut data, add))) {
                Ok(outcome) => assert!(rank != 0 && (outcome.is_err() || data == vec![4; len])),
                Err(_) => assert_eq!(rank, 0),
            }
            assert!(team.barrier().is_err());

            let team = world.duplicate()?;
            match team.start_allreduce_with(vec![1; len], add)?.wait() {
                Ok(sums) => assert!(rank != 0 && sums == vec![4; len]),
                Err(error) => assert!(rank != 0 || error.to_string().contains("panicked"), "{error}"),
            }
            world.barrier()
        });
    }
}

#[test]
fn a_call_made_of_several_collectives_is_named_whole() {
    testing::run(2, |world| {
        let map = farside::Map::<u64, u64>::new(world)?;
        let (name, error) = match world.rank() {
            0 => ("waiting for Map::count", map.count().unwrap_err()),
            // The first part of `count` matches this barrier.
            _ => ("waiting for Map::barrier", map.barrier().and_then(|()| map.barrier()).unwrap_err()),
        };
        assert!(error.to_string().contains(name), "{error}");
        Ok(())
    });
}

#[test]
fn a_mismatch_names_the_call_that_the_program_made() {
    testing::run(2, |world| {
        let (name, error) = match world.rank() {
            0 => ("`min_with_location`", world.min_with_location([(1, 0)]).unwrap_err()),
            _ => ("`scan_with`", world.scan_with(&mut [1], |a, b| a + b).unwrap_err()),
        };
        assert!(error.to_string().contains(name), "{error}");
        Ok(())
    });
}
