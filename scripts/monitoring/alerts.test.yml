# For `promtool test rules`. Each alert must fire for the instances that are in trouble, and for no other.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: up{instance="bad",job="memcached"}
        values: 0x10
      - series: up{instance="good",job="memcached"}
        values: 1 1 1 1 1 0 1
      - series: up{instance="other",job="node"}
        values: 0x10
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheDown",alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: memcached_commands_total{instance="bad",command="get",status="hit"}
        values: 0+9000x100 905000+5000x30
      - series: memcached_commands_total{instance="bad",command="get",status="miss"}
        values: 0+1000x100 105000+5000x30
      - series: memcached_commands_total{instance="good",command="get",status="hit"}
        values: 0+5000x130
      - series: memcached_commands_total{instance="good",command="get",status="miss"}
        values: 0+5000x130
      - series: memcached_commands_total{instance="quiet",command="get",status="hit"}
        values: 0+9x100 905+5x30
      - series: memcached_commands_total{instance="quiet",command="get",status="miss"}
        values: 0+1x100 105+5x30
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheHitRatioFell",alertstate="firing"})
        eval_time: 120m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: shardcached_queue_age_seconds{instance="bad",queue="probation"}
        values: 20x30
      - series: shardcached_queue_age_seconds{instance="good",queue="probation"}
        values: 900x30
      - series: shardcached_queue_age_seconds{instance="new",queue="probation"}
        values: 20x30
      - series: memcached_items_evicted_total{instance="bad"}
        values: 0+100x30
      - series: memcached_items_evicted_total{instance="good"}
        values: 0+100x30
      - series: memcached_items_evicted_total{instance="new"}
        values: 0x30
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheEvictsYoungItems",alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: shardcached_command_duration_seconds_bucket{instance="bad",kind="get",le="0.001024"}
        values: 0+900x30
      - series: shardcached_command_duration_seconds_bucket{instance="bad",kind="get",le="0.016384"}
        values: 0+1000x30
      - series: shardcached_command_duration_seconds_bucket{instance="bad",kind="get",le="+Inf"}
        values: 0+1000x30
      - series: shardcached_command_duration_seconds_bucket{instance="good",kind="get",le="0.001024"}
        values: 0+999x30
      - series: shardcached_command_duration_seconds_bucket{instance="good",kind="get",le="0.016384"}
        values: 0+1000x30
      - series: shardcached_command_duration_seconds_bucket{instance="good",kind="get",le="+Inf"}
        values: 0+1000x30
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheReadsAreSlow",alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: shardcached_resident_memory_bytes{instance="bad"}
        values: 1500000000x20
      - series: shardcached_resident_memory_bytes{instance="good"}
        values: 1050000000x20
      - series: memcached_limit_bytes{instance="bad"}
        values: 1000000000x20
      - series: memcached_limit_bytes{instance="good"}
        values: 1000000000x20
      - series: shardcached_shard_items{instance="bad",shard="0"}
        values: 5x20
      - series: shardcached_shard_items{instance="good",shard="0"}
        values: 5x20
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheMemoryIsHigh",alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: memcached_item_no_memory_total{instance="bad"}
        values: 0+5x20
      - series: memcached_item_no_memory_total{instance="good"}
        values: 7x20
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheRefusesWrites",alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: memcached_current_connections{instance="bad"}
        values: 1000x20
      - series: memcached_current_connections{instance="good"}
        values: 900x20
      - series: memcached_max_connections{instance="bad"}
        values: 1024x20
      - series: memcached_max_connections{instance="good"}
        values: 1024x20
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheConnectionsNearLimit",alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: memcached_connections_rejected_total{instance="bad"}
        values: 0+5x20
      - series: memcached_connections_rejected_total{instance="good"}
        values: 7x20
      - series: memcached_accepting_connections{instance="good"}
        values: 1x20
      - series: memcached_accepting_connections{instance="paused"}
        values: 0x20
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheRefusesConnections",alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}
          - {labels: '{instance="paused"}', value: 1}

  - interval: 1m
    input_series:
      - series: shardcached_login_failures_total{instance="bad"}
        values: 0+120x20
      - series: shardcached_login_failures_total{instance="good"}
        values: 0+2x20
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheLoginsFail",alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: shardcached_reload_failed{instance="bad"}
        values: 0x5 1x5
      - series: shardcached_reload_failed{instance="good"}
        values: 0x9 1
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheReloadFails",alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: shardcached_tls_certificate_expiry_timestamp_seconds{instance="bad"}
        values: 1200000x20
      - series: shardcached_tls_certificate_expiry_timestamp_seconds{instance="good"}
        values: 1300000x20
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheCertificateExpires",alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: shardcached_warm_start{instance="bad"}
        values: 0x10
      - series: shardcached_warm_start{instance="good"}
        values: 1x10
      - series: memcached_uptime_seconds{instance="bad"}
        values: 0+60x10
      - series: memcached_uptime_seconds{instance="good"}
        values: 0+60x10
      - series: shardcached_warm_start{instance="old"}
        values: 0x10
      - series: memcached_uptime_seconds{instance="old"}
        values: 9000+60x10
      - series: shardcached_warm_start{instance="filled"}
        values: 0x10
      - series: memcached_uptime_seconds{instance="filled"}
        values: 0+60x10
      - series: shardcached_peer_fill_items_total{instance="filled"}
        values: 500x10
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheStartedCold",alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}

  - interval: 1m
    input_series:
      - series: shardcached_peer_fill_hidden{instance="bad"}
        values: 1x10
      - series: shardcached_peer_fill_hidden{instance="good"}
        values: 0x9 1
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="CacheFollowerIsBehind",alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="bad"}', value: 1}
