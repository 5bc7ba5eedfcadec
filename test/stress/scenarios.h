// Each scenario returns if it passes, and throws if not. main.cpp describes their parameters.
#pragma once

namespace dapple::stress {

// connections.cpp
void run_many_to_one();
void run_all_to_all();
void run_client_churn();
void run_address_exchanges();
void run_idle_connections();
void run_resident_rings();

// faults.cpp
void run_transfer();
void run_traffic_with_churn();
void run_mtu_boundaries();
void run_outage();
void run_garbage();
void run_kill_and_restart();
void run_killed_peer();
void run_unresponsive_peer();
void run_stopped_peer();
void run_one_stopped_client();
void run_suspended_job();

// local_peers.cpp
void run_other_user();
void run_fds_in_flight();
void run_full_backlog();

// lifetime.cpp
void run_open_fork_close();
void run_teardown_races();

// resources.cpp
void run_resource_failures();
void run_verbs_failures();

// limits.cpp
void run_pz_limit();
void run_object_limits();
void run_post_limits();
void run_message_size_limit();
void run_uncredited_limits();
void run_pending_request_limit();
void run_outstanding_request_limit();
void run_peer_limit();
void run_close_timeouts();
void run_fd_limits();

}  // namespace dapple::stress
