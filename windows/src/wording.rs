//! Numbers in error messages, which must read well for one as for many.

use std::fmt;

/// A number and the singular of what it counts: "1 rank", "2 ranks".
#[derive(Clone, Copy, Debug)]
pub struct Count(pub usize, pub &'static str);

impl Count {
    /// The verb "do" with this as its subject.
    pub fn does(self) -> &'static str {
        if self.0 == 1 { "does" } else { "do" }
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.0, self.1, if self.0 == 1 { "" } else { "s" })
    }
}

/// The ranks of a team of this size: "only rank 0", "ranks 0 to 3".
#[derive(Clone, Copy, Debug)]
pub struct AllRanks(pub usize);

impl fmt::Display for AllRanks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("no rank"),
            1 => f.write_str("only rank 0"),
            size => write!(f, "ranks 0 to {}", size - 1),
        }
    }
}
