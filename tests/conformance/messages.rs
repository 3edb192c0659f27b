use farside::ErrorKind;

use crate::paths::on_every_path;
use crate::{assert_refused, neighbours};

#[test]
fn short_and_long_messages_keep_their_order_whoever_comes_first() {
    on_every_path(3, |world| {
        let (left, right) = neighbours(world);
        let lengths = [0, 3, 100_000, 1, 4096, 4097, 0, 16_383, 16_384, 32_768, 32_769, 500_000, 2];
        let message =
            |rank: usize, i: usize| Vec::from_iter((0..lengths[i]).map(|at| (at * 9 + i * 3 + rank) as u64));
        for receives_first in [true, false] {
            let post = || {
                Vec::from_iter(
                    lengths.map(|len| world.start_receive(left, None, vec![0u64; len + 1]).unwrap()),
                )
            };
            let early = receives_first.then(post);
            world.barrier()?;
            let sends = Vec::from_iter(
                (0..lengths.len()).map(|i| world.start_send(right, i as u32, message(world.rank(), i))),
            );
            world.barrier()?;
            for (i, receive) in early.unwrap_or_else(post).into_iter().enumerate() {
                let (data, status) = receive.wait()?;
                assert_eq!((status.source, status.tag, status.count::<u64>()), (left, i as u32, lengths[i]));
                assert!(data == message(left, i));
            }
            sends.into_iter().try_for_each(|send| send?.wait().map(drop))?;
        }
        Ok(())
    });
}

/// Each message is a reply, so it arrives while its receive is polling the ring.
#[test]
fn a_prompt_answer_is_matched_by_the_same_rules_as_any_message() {
    on_every_path(2, |world| {
        let twin = world.duplicate()?;
        for round in 0..3000u64 {
            if world.rank() == 1 {
                world.receive::<u8>(0, 0, &mut [])?;
                match round % 5 {
                    0 => {}
                    1 => twin.send(0, 1, &[!round])?,
                    2 => world.send(0, 2, &[!round])?,
                    3 => world.send(0, 1, &[!round])?,
                    _ => world.send(0, 1, &[!round; 2])?,
                }
                world.send(0, 1, &[round])?;
                continue;
            }
            let earlier = (round % 5 == 3).then(|| world.start_receive(1, None, vec![0u64])).transpose()?;
            let mut answer = [0u64; 2];
            world.send::<u8>(1, 0, &[])?;
            if round % 5 == 4 {
                assert_refused(world.receive(1, 1, &mut answer[..1]), ErrorKind::Truncated, &["16 bytes"]);
                assert_eq!(answer, [!round, 0]);
            }
            let status = world.receive(None, 1, &mut answer)?;
            assert_eq!((answer, status.source, status.tag, status.bytes), ([round, 0], 1, 1, 8));
            match (round % 5, earlier) {
                (1, _) => _ = twin.receive(1, 1, &mut answer)?,
                (2, _) => _ = world.receive(1, 2, &mut answer)?,
                (_, Some(earlier)) => answer[0] = earlier.wait()?.0[0],
                _ => continue,
            }
            assert_eq!(answer[0], !round);
        }
        Ok(())
    });
}

/// Both ranks send first, which would be a deadlock once the credit had run out.
#[test]
fn short_messages_give_their_credit_back() {
    on_every_path(2, |world| {
        let (other, mut answer) = (1 - world.rank(), [0u32; 500]);
        for round in 0..3000 {
            world.send(other, 0, &[round; 500])?;
            world.receive(other, 0, &mut answer)?;
            assert_eq!(answer, [round; 500]);
        }
        Ok(())
    });
}

#[test]
fn a_later_message_is_matched_behind_more_than_the_eager_budget() {
    on_every_path(2, |world| {
        let other = 1 - world.rank();
        let sends = Vec::from_iter((0..200).map(|i| world.start_send(other, 1, vec![i; 4000]).unwrap()));
        let last = world.start_send(other, 2, vec![7u32])?;
        let mut buffer = [0u32; 4000];
        assert_eq!((world.receive(other, 2, &mut buffer)?.bytes, buffer[0]), (4, 7));
        for i in 0..200 {
            world.receive(other, 1, &mut buffer)?;
            assert_eq!(buffer, [i; 4000]);
        }
        sends.into_iter().chain([last]).try_for_each(|send| send.wait().map(drop))
    });
}

#[test]
fn probes_and_wildcards_see_only_the_users_messages_in_their_own_team() {
    on_every_path(4, |world| {
        let twin = world.duplicate()?;
        let rank = world.rank();
        if rank > 0 {
            twin.send(0, 0, &[0u8])?;
            world.send(0, u32::MAX - rank as u32, &vec![rank; 3000 * rank])?;
        }
        let mut sources = Vec::new();
        while rank == 0 && sources.len() < 3 {
            let status = world.probe(None, None)?;
            assert_eq!(world.try_probe(status.source, status.tag)?, Some(status));
            let mut buffer = vec![0usize; status.count::<usize>()];
            assert_eq!(world.receive(None, status.tag, &mut buffer)?, status);
            assert_eq!(
                (buffer, status.tag),
                (vec![status.source; 3000 * status.source], u32::MAX - status.source as u32)
            );
            sources.push(status.source);
        }
        world.barrier()?;
        assert_eq!(world.try_probe(None, None)?, None);
        assert!(rank > 0 || sources.iter().product::<usize>() == 6);
        Ok(())
    });
}

#[test]
fn a_message_longer_than_its_buffer_is_an_error_and_the_next_still_arrives() {
    on_every_path(3, |world| {
        let (left, right) = neighbours(world);
        for (sent, room) in [(10, 4), (100_000, 60_000), (300_000, 60_000), (300_000, 0)] {
            let send = world.start_send(right, 0, vec![1u8; sent])?;
            world.send(right, 0, &[2u8; 3])?;
            let mut buffer = vec![0u8; room + 4];
            let words = [&format!("sent {sent} bytes")[..], &format!("holds {room}")];
            assert_refused(world.receive(left, 0, &mut buffer[..room]), ErrorKind::Truncated, &words);
            assert!(buffer[..room].iter().all(|&byte| byte == 1) && buffer[room..] == [0; 4]);
            assert_refused(world.receive(left, 0, &mut [0u16; 2]), ErrorKind::Mismatch, &["3 bytes", "u16"]);
            send.wait()?;
        }
        Ok(())
    });
}

#[test]
fn two_ranks_that_swap_long_messages_may_reuse_their_buffers_at_once() {
    on_every_path(2, |world| {
        let (rank, other) = (world.rank(), 1 - world.rank());
        let message = |seed: usize, len: usize| (0..len).map(move |at| (at * 7 + seed) as u32);
        let mut data = Vec::new();
        for (round, len) in [10_000, 70_001, 300_000, 70_001].into_iter().enumerate() {
            data.clear();
            data.extend(message(2 * round + rank, len));
            let send = world.start_send(other, 0, data)?;
            let receive = world.start_receive(other, 0, vec![0u32; len])?;
            data = send.wait()?.0;
            data.fill(0);
            assert!(receive.wait()?.0.into_iter().eq(message(2 * round + other, len)));
        }
        Ok(())
    });
}

#[test]
fn a_dropped_transfer_lets_go_of_its_buffer() {
    on_every_path(2, |world| {
        let other = 1 - world.rank();
        let receive = world.start_receive(other, 0, vec![0u8; 1])?;
        assert!(!receive.test()?);
        drop((receive, world.start_send(other, 1, vec![1u8; 300_000])?));
        world.barrier()?;
        assert_refused(
            world.receive(other, 1, &mut vec![0u8; 300_000]),
            ErrorKind::PeerFailed,
            &["gave a message up"],
        );
        let mut byte = [0u8];
        world.send(other, 0, &[5u8])?;
        world.receive(other, 0, &mut byte)?;
        assert_eq!(byte, [5]);
        Ok(())
    });
}

#[test]
fn a_listening_thread_outlives_the_other_ranks_until_its_own_rank_stops_it() {
    on_every_path(2, |world| {
        if world.rank() == 1 {
            return Ok(());
        }
        std::thread::scope(|scope| {
            let listener = scope.spawn(|| world.receive::<u8>(None, None, &mut []));
            assert!(world.receive::<u8>(1, 9, &mut []).is_err(), "rank 1 has finished");
            std::thread::sleep(std::time::Duration::from_millis(700));
            world.send::<u8>(0, 0, &[])?;
            assert_eq!(listener.join().unwrap()?.source, 0);
            Ok(())
        })
    });
}

#[test]
fn a_send_of_any_length_is_cancelled_until_it_is_matched() {
    on_every_path(2, |world| {
        let (other, data) = (1 - world.rank(), vec![7u8; 1 << 20]);
        // SAFETY: the data outlive the requests.
        let start = |len| unsafe { farside::raw::start_send(world, other, 0, data.as_ptr(), len, false) };
        let kept = start(4)?;
        for len in [0, 8, 40_000, data.len()] {
            assert!(start(len)?.cancel_send()?, "{len} bytes");
        }
        world.barrier()?;
        assert_eq!(world.receive(other, 0, &mut [0u32; 4])?.bytes, 4);
        world.barrier()?;
        assert!(!kept.cancel_send()? && world.try_probe(other, None)?.is_none());
        world.barrier()
    });
}
