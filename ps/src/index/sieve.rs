//! Tells most of a list's lone ids from those that may repeat, with no branch and within the L1 cache.

const BITS_PER_ID: usize = 16;

#[derive(Default)]
pub(crate) struct Sieve {
    /// Pairs of words: the hashes seen, and those seen again.
    words: Vec<[u64; 2]>,
    shift: u32,
}

impl Sieve {
    /// Returns a bound on how many distinct ids may repeat.
    pub(crate) fn load(&mut self, ids: &[u64]) -> usize {
        let bits = (ids.len() * BITS_PER_ID).next_power_of_two().max(64);
        self.shift = u64::BITS - bits.ilog2();
        self.words.clear();
        self.words.resize(bits / 64, [0; 2]);
        let mut collisions = 0;
        for &id in ids {
            let (word, bit) = self.locate(id);
            let [seen, again] = &mut self.words[word];
            collisions += usize::from(*seen & bit != 0);
            *again |= *seen & bit;
            *seen |= bit;
        }
        ids.len().min(2 * collisions)
    }

    #[inline]
    pub(crate) fn may_repeat(&self, id: u64) -> bool {
        let (word, bit) = self.locate(id);
        self.words[word][1] & bit != 0
    }

    /// A weak hash will do: a collision only sends an id to the exact check.
    #[inline]
    fn locate(&self, id: u64) -> (usize, u64) {
        let hash = (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift) as usize;
        (hash / 64, 1 << (hash % 64))
    }
}
