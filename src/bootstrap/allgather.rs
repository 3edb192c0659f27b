//! Joining a job through any allgather. Each rank holds the addresses of all ranks.

use farside_windows::wording::Count;
use serde::de::DeserializeOwned;

use super::{
    Allgather, Bootstrap, MAX_ADDRESS, Secret, codec,
    directory::Backend,
    placement::{Location, Placement},
    raise_descriptor_limit, random_secret,
};
use crate::{Error, ErrorKind, Result, error::bail, settings::Settings};

struct Addresses(Vec<Vec<u8>>);

impl Backend for Addresses {
    fn address(&self, rank: usize) -> Result<Vec<u8>> {
        Ok(self.0[rank].clone())
    }
}

/// Joins the job. Every rank proposes a secret, and rank 0's is used.
pub(super) fn join<'a>(
    settings: &Settings,
    launcher: &'static str,
    rank: usize,
    size: usize,
    mut allgather: Allgather<'a>,
) -> Result<Bootstrap<'a>> {
    raise_descriptor_limit(size);
    let (location, host) = Location::here(settings);
    let all: Vec<(Secret, _)> =
        gather(&mut allgather, rank, size, &codec::to_bytes(&(random_secret()?, location))?)?;
    let (secrets, locations): (Vec<Secret>, Vec<Location>) = all.into_iter().unzip();

    let publish = Box::new(move |address: &[u8]| {
        // The application's allgather needs equal lengths. The longest address has two bytes for its length.
        let mut padded = codec::to_bytes(&address)?;
        padded.resize(2 + MAX_ADDRESS, 0);
        let addresses = gather(&mut allgather, rank, size, &padded)?;
        Ok(Box::new(Addresses(addresses)) as Box<dyn Backend>)
    });
    let placement = Placement::of_all(&locations)[rank];
    Ok(Bootstrap { launcher, rank, size, secret: secrets[0], host, placement, publish })
}

/// Gathers every rank's bytes, and decodes them.
fn gather<T: DeserializeOwned>(
    allgather: &mut Allgather<'_>,
    rank: usize,
    size: usize,
    mine: &[u8],
) -> Result<Vec<T>> {
    let all = allgather(mine)?;
    if all.len() != size {
        bail!(
            Launch,
            "the allgather returned {} for a job of {}",
            Count(all.len(), "item"),
            Count(size, "rank")
        );
    }
    if all[rank] != mine {
        bail!(Launch, "the allgather did not return rank {rank}'s own bytes as entry {rank}");
    }
    let decode = |bytes: &Vec<u8>| postcard::from_bytes(bytes).ok().filter(|_| bytes.len() == mine.len());
    let garbled = |rank| {
        let message =
            format!("rank {rank}'s entry in the allgather is garbled, or from another Farside version");
        Error::caused_by(ErrorKind::Launch, rank, message)
    };
    all.iter().enumerate().map(|(rank, bytes)| decode(bytes).ok_or_else(|| garbled(rank))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_job_of_one_reads_its_own_address() {
        let settings = Settings::default();
        let [first, second] = [(); 2].map(|()| Bootstrap::alone(&settings).unwrap());
        assert_ne!(first.secret(), second.secret());
        assert!(first.one_host() && !first.oversubscribed() && first.host() == second.host());
        let directory = first.publish(b"address").unwrap();
        assert_eq!(directory.address(0).unwrap(), b"address");
        assert_eq!(directory.address(1).unwrap_err().kind(), ErrorKind::InvalidRank);
        assert_eq!(
            second.publish(&[0; MAX_ADDRESS + 1]).err().map(|error| error.kind()),
            Some(ErrorKind::Limit)
        );
    }

    proptest! {
        #[test]
        fn a_faulty_allgather_gives_an_error(others in prop::collection::vec(any::<Vec<u8>>(), 0..3)) {
            let allgather = Box::new(|mine: &[u8]| Ok([&[mine.to_vec()], &others[..]].concat()));
            let joined = Bootstrap::from_allgather(&Settings::default(), 0, 2, allgather);
            prop_assert_eq!(joined.err().map(|error| error.kind()), Some(ErrorKind::Launch));
        }
    }
}
