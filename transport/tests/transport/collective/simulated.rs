//! Collectives on the simulated NIC, while its links fail.

use farpull_transport::Transport;
use farpull_transport::simulated::{Fault, HostSpec, SimulatedNetwork};

use super::launch;
use super::results::check_every_collective;
use crate::support::{PATIENCE, config};

#[test]
fn link_faults_change_no_result() {
    let faults = [Fault::LostRequest, Fault::LostAcknowledgement, Fault::BrokenChain, Fault::PortFlap];
    for (seed, fault) in (0..).zip(faults) {
        let network = SimulatedNetwork::new(seed);
        let config = |_| {
            let mut config = config(Transport::Rdma);
            config.auto_shm = false;
            config.rdma.simulated_nic = Some(network.host(HostSpec::default()));
            config
        };
        launch(config, &[0, 1, 2], |candidate| {
            let mut group = candidate.join(PATIENCE).unwrap();
            for len in [1001, 100_001] {
                if group.rank() == 0 {
                    network.inject(fault, 3 + seed);
                }
                check_every_collective(&mut group, len);
            }
        });
        assert_eq!((network.faults_pending(), network.violations()), (0, vec![]));
    }
}
