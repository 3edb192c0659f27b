use farside::ErrorKind::{InvalidArgument, InvalidRank, Mismatch, OutOfBounds, OutOfMemory, Unsupported};
use farside::{Cmp, Op, Passive, Pattern, Signal, Signals, Symmetric, Window, WindowOptions};

use crate::paths::on_every_path;
use crate::{assert_refused, both_memories, neighbours, read_all};

#[test]
fn a_wrong_rank_range_or_argument_is_refused_and_writes_nothing() {
    on_every_path(3, |world| {
        let (_, right) = neighbours(world);
        let signals = Signals::new(world, 1)?;
        for window in both_memories::<f64>(world, 10)? {
            // The second time round, the target has been mapped.
            for _ in 0..2 {
                for rank in [3, usize::MAX] {
                    let calls = [
                        window.put(rank, 0, &[1.0]),
                        window.get(rank, 0, &mut []),
                        window.add(rank, 0, 1.0),
                        window.flush(rank),
                    ];
                    calls
                        .into_iter()
                        .for_each(|call| assert_refused(call, InvalidRank, &[&rank.to_string(), "0 to 2"]));
                }
                for index in [9, 11, 1 << 61, usize::MAX] {
                    let words = [&index.to_string(), "window of 10"];
                    assert_refused(window.put(right, index, &[1.0; 2]), OutOfBounds, &words);
                    assert_refused(window.get(right, index, &mut [1.0; 2]), OutOfBounds, &words);
                    assert_refused(window.accumulate(right, index, &[1.0; 2], Op::Sum), OutOfBounds, &words);
                    assert_refused(window.fetch_add(right, index.max(10), 1.0), OutOfBounds, &words[1..]);
                    assert_refused(
                        window.put_indexed(right, &[0, index.max(10)], &[1.0; 2]),
                        OutOfBounds,
                        &[],
                    );
                }
                let four = Pattern::contiguous(0, 4)?;
                assert_refused(
                    window.put_strided(right, &four, &[1.0; 3], &four),
                    OutOfBounds,
                    &["slice has 3"],
                );
                assert_refused(
                    window.put_indexed(right, &[0, 1], &[1.0]),
                    InvalidArgument,
                    &["1 element and", "2"],
                );
                assert_refused(window.update(right, 0, 1.0, Op::Xor), InvalidArgument, &["xor", "f64"]);
                assert_refused(window.accumulate(right, 0, &[1.0], Op::Or), InvalidArgument, &["or", "f64"]);
                assert_refused(
                    window.get_accumulate(right, 0, &[1.0], &mut [], Op::Sum),
                    InvalidArgument,
                    &[],
                );
                assert_refused(
                    window.put_signal(right, 0, &[1.0], &signals, 1, Signal::Add(1)),
                    OutOfBounds,
                    &[],
                );
                assert_refused(
                    window.put_signal(right, 10, &[1.0], &signals, 0, Signal::Add(1)),
                    OutOfBounds,
                    &[],
                );
                window.barrier()?;
                assert_eq!((read_all(&window, right)?, signals.value(0)?), (vec![0.0; 10], 0));
            }
        }
        assert_refused(signals.wait_until(1, Cmp::Eq, 0), OutOfBounds, &[]);
        assert_refused(signals.wait_any(&[], Cmp::Eq, 0), InvalidArgument, &[]);
        assert_refused(Pattern::<f64>::strided(0, &[(usize::MAX, 2)]), OutOfBounds, &[]);
        assert_refused(
            Passive::<u8>::zeroed(world, 1)?.lock_shared(usize::MAX, |_| Ok(())),
            InvalidRank,
            &[],
        );
        assert_refused(Window::<u8>::zeroed(world, 1)?.pscw(&[3], &[], |_| Ok(())), InvalidRank, &[]);
        assert_refused(world.send(3, 0, &[0u8]), InvalidRank, &[]);
        assert_refused(world.subset(&[world.rank(); 2], 0), InvalidArgument, &["twice"]);
        Ok(())
    });
}

#[test]
fn ranks_that_disagree_on_a_window_collective_all_get_an_error_and_go_on() {
    on_every_path(5, |world| {
        let (left, right) = neighbours(world);
        // Enough rounds that the team changes from messages to its shared-memory barrier halfway.
        for odd_one in 0..5 {
            let odd = world.rank() == odd_one;
            let usual = || Window::<u64>::zeroed(world, 8).map(drop);
            assert_refused(Window::<u64>::zeroed(world, 8 + usize::from(odd)), Mismatch, &["8 to 9"]);
            assert_refused(
                if odd { Window::<f64>::zeroed(world, 8).map(drop) } else { usual() },
                Mismatch,
                &["Window::zeroed"],
            );
            assert_refused(
                if odd { Symmetric::<u64>::zeroed(world, 8).map(drop) } else { usual() },
                Mismatch,
                &[],
            );
            assert_refused(if odd { world.barrier() } else { usual() }, Mismatch, &[]);
            assert_refused(
                Window::<u64>::with_options(world, 8, &WindowOptions::new().pinned(odd)),
                Mismatch,
                &[],
            );

            let mut window = Window::<usize>::zeroed(world, 1)?;
            window.fence(|epoch| epoch.put(right, 0, &[world.rank()]))?;
            assert_eq!(window.local()?, [left]);
            assert_refused(
                if odd { window.into_passive().map(drop) } else { window.fence(|_| Ok(())) },
                Mismatch,
                &[],
            );
        }
        Ok(())
    });
}

#[test]
fn an_allocation_that_fails_on_one_rank_fails_on_all_and_the_job_goes_on() {
    on_every_path(3, |world| {
        let uneven = WindowOptions::new().uneven(true);
        for len in [1 << 47, usize::MAX / 8, usize::MAX] {
            assert_refused(Window::<u64>::zeroed(world, len), OutOfMemory, &[]);
            assert_refused(
                Window::<u64>::with_options(world, if world.rank() == 1 { len } else { 1 }, &uneven),
                OutOfMemory,
                &[],
            );
        }
        assert_refused(Window::<u8>::zeroed(world, 1 << 45), OutOfMemory, &["TiB", "need"]);
        assert_refused(Window::<()>::zeroed(world, 1), Unsupported, &["need a size"]);
        let window = Symmetric::<u64>::zeroed(world, 1)?;
        window.add(0, 0, 1)?;
        window.barrier()?;
        assert_eq!(window.load(0, 0)?, 3);
        Ok(())
    });
}

#[test]
fn errors_speak_of_one_rank_or_element_in_the_singular() {
    farside::testing::run(1, |world| {
        let window = Symmetric::<u8>::zeroed(world, 1)?;
        assert_refused(world.send(1, 0, &[0u8]), InvalidRank, &["the team has only rank 0"]);
        assert_refused(window.put(1, 0, &[0]), InvalidRank, &["only rank 0"]);
        assert_refused(window.put(0, 1, &[0]), OutOfBounds, &["1 element at index 1 does not fit"]);
        assert_refused(window.put(0, 0, &[0; 2]), OutOfBounds, &["2 elements at index 0 do not fit"]);
        assert_refused(
            world.alltoall_uneven(&[&[0u8][..]; 2]),
            InvalidArgument,
            &["the team has 1 rank and"],
        );
        Ok(())
    });
}
