//! The paths of jobs that only faults lead to.

dunlin_gossip::rare_paths! {
    TAKEN_OVER = "a follower took a job over";
    COMMIT_INHERITED = "a new leader published what the last had committed";
    OLD_LEADER_REFUSED = "a worker refused a leader that had been deposed";
    INPUT_LOST = "a vertex could not read its input";
    RERUN_DIFFERED = "a rerun wrote something else, so its consumers ran again";
    STRAGGLER_DUPLICATED = "a straggler was duplicated";
    SUBMITTED_AGAIN = "a job was lost before it had a journal, and was submitted again";
}
