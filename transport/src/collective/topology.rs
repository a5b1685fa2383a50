//! Who talks to whom. It follows from the ranks' hosts alone, and needs O(log ranks) neighbours a rank.

use std::collections::{BTreeSet, HashMap};

/// One rank's place in the group.
///
/// A core of 2^k ranks forms a hypercube, and every other rank hangs below one of them: in a binomial tree
/// within its host, or as a leader left over. All ranks also form a ring that visits each host once.
#[derive(Debug)]
pub(super) struct Topology {
    pub(super) rank: usize,
    pub(super) parent: Option<usize>,
    /// In the order in which their values are added.
    pub(super) children: Vec<usize>,
    /// One for each dimension of the hypercube.
    pub(super) partners: Vec<usize>,
    ring: Vec<usize>,
    position: usize,
}

/// The parent and children of `index` in a binomial tree over `0..count`.
pub(super) fn binomial(index: usize, count: usize) -> (Option<usize>, Vec<usize>) {
    let children = (0..index.trailing_zeros()).map(|bit| index + (1 << bit));
    ((index > 0).then(|| index & (index - 1)), children.take_while(|&child| child < count).collect())
}

/// The ranks of each host, the hosts ordered by their lowest rank.
fn by_host(hosts: &[u64]) -> Vec<Vec<usize>> {
    let (mut teams, mut seen) = (Vec::<Vec<usize>>::new(), HashMap::new());
    for (rank, host) in hosts.iter().enumerate() {
        let team = *seen.entry(host).or_insert_with(|| {
            teams.push(Vec::new());
            teams.len() - 1
        });
        teams[team].push(rank);
    }
    teams
}

impl Topology {
    pub(super) fn new(rank: usize, hosts: &[u64]) -> Self {
        let mut teams = by_host(hosts);
        if teams.len() == 1 {
            // There is no network to spare, and a hypercube takes half the steps of a tree.
            teams = (0..hosts.len()).map(|rank| vec![rank]).collect();
        }
        let ring = teams.concat();
        let position = ring.iter().take_while(|&&each| each != rank).count();
        let host = teams.iter().take_while(|team| !team.contains(&rank)).count();
        let team = &teams[host];
        let (parent, children) = binomial(team.partition_point(|&each| each < rank), team.len());
        let mut parent = parent.map(|index| team[index]);
        let mut children: Vec<_> = children.into_iter().map(|index| team[index]).collect();
        let mut partners = Vec::new();
        let dimensions = teams.len().ilog2();
        let core = 1 << dimensions;
        if parent.is_none() && host >= core {
            parent = Some(teams[host - core][0]);
        } else if parent.is_none() {
            children.extend(teams.get(host + core).map(|team| team[0]));
            partners.extend((0..dimensions).map(|bit| teams[host ^ (1 << bit)][0]));
        }
        Self { rank, parent, children, partners, ring, position }
    }

    pub(super) fn size(&self) -> usize {
        self.ring.len()
    }

    /// The rank that is `steps` places before ours in the ring.
    pub(super) fn behind(&self, steps: usize) -> usize {
        self.ring[(self.position + self.size() - steps % self.size()) % self.size()]
    }

    pub(super) fn previous(&self) -> usize {
        self.behind(1)
    }

    pub(super) fn next(&self) -> usize {
        self.behind(self.size() - 1)
    }

    pub(super) fn neighbours(&self) -> BTreeSet<usize> {
        let tree = self.parent.iter().chain(&self.children).chain(&self.partners).copied();
        tree.chain([self.previous(), self.next()]).filter(|&rank| rank != self.rank).collect()
    }
}
