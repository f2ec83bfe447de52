# Prometheus rules for servers that run with --metrics. docs/troubleshooting.md says what to do about each.
# CacheDown expects the scrape job to be called memcached. The thresholds are starting points.
groups:
  - name: shardcached
    rules:
      - record: cache:reads:rate5m
        expr: sum without (command, status) (rate(memcached_commands_total{command="get"}[5m]))
      - record: cache:hit_ratio:rate5m
        expr: |
          sum without (command, status) (rate(memcached_commands_total{command="get",status="hit"}[5m]))
          / (cache:reads:rate5m > 0)

      - alert: CacheDown
        expr: up{job="memcached"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer, or one of its shards is stuck.

      - alert: CacheHitRatioFell
        expr: |
          cache:hit_ratio:rate5m < 0.8 * avg_over_time(cache:hit_ratio:rate5m[1h] offset 30m)
          and cache:reads:rate5m > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The hit ratio is a fifth below that of the hour before.

      - alert: CacheEvictsYoungItems
        expr: |
          shardcached_queue_age_seconds{queue="probation"} < 60
          and ignoring (queue) rate(memcached_items_evicted_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: New items are evicted within a minute unless they are used.

      - alert: CacheReadsAreSlow
        expr: histogram_quantile(0.99, rate(shardcached_command_duration_seconds_bucket{kind="get"}[5m])) > 0.005
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One read in a hundred takes over 5 ms in the server.

      - alert: CacheMemoryIsHigh
        expr: |
          shardcached_resident_memory_bytes > 1.15 * memcached_limit_bytes + 64 * 2^20
            + 2 * 2^20 * count without (shard) (shardcached_shard_items)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Resident memory is well above what -m accounts for.

      - alert: CacheRefusesWrites
        expr: rate(memcached_item_no_memory_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Writes are refused for lack of memory.

      - alert: CacheConnectionsNearLimit
        expr: memcached_current_connections > 0.9 * memcached_max_connections
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over nine tenths of the connections of -c are in use.

      - alert: CacheRefusesConnections
        expr: rate(memcached_connections_rejected_total[5m]) > 0 or memcached_accepting_connections == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: New clients are refused or left waiting.

      - alert: CacheLoginsFail
        expr: rate(shardcached_login_failures_total[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than one login a second fails. The log names the clients.

      - alert: CacheReloadFails
        expr: shardcached_reload_failed == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A password file, tenants file or certificate is unusable, so the old one serves. The log says why.

      - alert: CacheCertificateExpires
        expr: shardcached_tls_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A certificate of the server expires within 14 days.

      - alert: CacheFollowerIsBehind
        expr: shardcached_peer_fill_hidden == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The server is too far behind its source, and answers misses for its copies. The log says why.

      - alert: CacheStartedCold
        expr: shardcached_warm_start == 0 and memcached_uptime_seconds < 900 unless shardcached_peer_fill_items_total > 0
        labels: {severity: info}
        annotations:
          summary: The server has started with an empty cache.
