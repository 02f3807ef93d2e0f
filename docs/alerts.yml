# Rules for Prometheus. Each fires for something that Dunlin does not mend by itself.
groups:
  - name: dunlin
    rules:
      - alert: NodeSilent
        expr: up{job="dunlin"} == 0
        for: 10m
        annotations:
          summary: The node does not answer its scraper. If none does, no other rule can fire.
      - alert: NoMajority
        expr: dunlin_available == 0
        for: 1m
        annotations:
          summary: Some paths cannot be written from this node. Start the nodes that are down.
      - alert: NodeDown
        expr: max(dunlin_members_unreachable) > 0
        for: 10m
        annotations:
          summary: The swarm tolerates fewer failures. `dunlin status` names the node.
      - alert: CopiesMissing
        expr: sum(dunlin_extents_under_replicated) + sum(dunlin_extents_damaged) > 0
        for: 1h
        annotations:
          summary: Repair has no node or no room for some copies. `dunlin fsck` names the files.
      - alert: NodeFilling
        expr: dunlin_stored_bytes / dunlin_capacity_bytes > 0.85
        annotations:
          summary: Add nodes, or delete files.
      - alert: AppendsUndelivered
        expr: max(dunlin_appends_undelivered) > 0
        annotations:
          summary: Deferred appends could not join their file. They lie under /.dunlin/undelivered/.
      - alert: RequestsFailing
        expr: sum by (instance) (rate(dunlin_requests_total{status=~"500|503|504", operation!="GET /ready"}[5m])) > 0
        for: 10m
        annotations:
          summary: The node's log has each cause.
      - alert: ClientsKeptWaiting
        expr: dunlin_waiting_requests > 0 or rate(dunlin_refused_connections_total[5m]) > 0
        for: 15m
        annotations:
          summary: Spread the clients over more nodes, or raise memory, max_jobs or max_connections.
      - alert: QueryBehind
        expr: max by (query) (dunlin_query_lag_seconds) > 300 or max by (query) (dunlin_query_failing) > 0
        for: 10m
        annotations:
          summary: A continuous query is failing, or has more input than it can take. `EXPLAIN QUERY` names the fragment.
