//! The paths of storage that only faults lead to.

dunlin_gossip::rare_paths! {
    RETRY_MET_RECEIPT = "a retry found the receipt of its first send";
    RETRY_TOO_OLD = "a retry came after its receipt might have expired";
    WRITE_FENCED = "a write came after its extents might have been collected";
    DEFERRED_TWICE = "a deferred append was delivered a second time";
    DEFERRED_SET_ASIDE = "a deferred append could not join its file";
    DATES_CORRECTED = "a head was dated again, after clocks had disagreed";
    MERGE_OVERTAKEN = "a merge was overtaken by another";
    READ_CHOSE_AGAIN = "a read had to finish another's write";
    READ_FOLLOWED_MERGE = "a read followed its bytes to a merged extent";
    READ_ANOTHER_COPY = "a read was sent damaged bytes, and took another copy";
    LISTING_SETTLED = "a listing had to settle a head first";
    TOMBSTONE_NEEDED = "a tombstone stayed, since a home still had an older value";
    ENTRY_BURIED_AGAIN = "a purged file came back to the catalog, and was buried again";
    SURPLUS_DROPPED = "a surplus copy was dropped";
    CHANGE_ABANDONED = "a change of the ring was abandoned";
    NODE_EVICTED = "a node was evicted";
    EVICTED_RETURNED = "an evicted node asked to join again";
    IDENTITY_ENDED = "a node had lost records, and took a new identity";
    SEGMENT_SALVAGED = "a damaged segment of the log was cleaned";
}
