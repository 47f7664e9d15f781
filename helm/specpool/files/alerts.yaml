# templates/monitoring.yaml fills in the release's labels, the threshold and the number of operators, and the query
# for a pool that is asleep: it may scale to zero, has done so, and has had no request for two minutes.
groups:
  - name: specpool
    rules:
      - alert: SpecpoolCannotServe
        expr: >-
          (max by (namespace, release) (specpool_pool_targets{$POOL}) == 0 or absent(specpool_pool_targets{$POOL}))
          unless $ASLEEP
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway sees a target. Look at the gateways, Redis and the target pods.
      - alert: SpecpoolRedisUnreachable
        expr: min by (namespace, release) (specpool_registered{$POOL}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A gateway or a worker cannot renew its lease in Redis. Its log says why.
      - alert: SpecpoolRequestsFailing
        expr: >-
          sum by (namespace, release) (rate(specpool_errors_total{$POOL, error_type=~"internal|unavailable"}[5m]))
          / sum by (namespace, release)
          (rate(gen_ai_server_request_duration_seconds_count{$POOL, error_type=~"|internal|unavailable"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail through no fault of their own. The logs have their ids.
      - alert: SpecpoolOverloaded
        expr: sum by (namespace, release) (rate(specpool_errors_total{$POOL, error_type="resource_exhausted"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are being refused for lack of room.
      - alert: SpecpoolSlowFirstTokens
        expr: >-
          histogram_quantile(0.9, sum by (namespace, release, le)
          (rate(gen_ai_server_time_to_first_token_seconds_bucket{$POOL}[5m]))) > $FIRST_TOKEN_S
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in ten waits over $FIRST_TOKEN_S s for its first token.
      - alert: SpecpoolOutOfKv
        expr: >-
          sum by (namespace, release) (rate(specpool_preemptions_total{$POOL, role="target"}[5m]))
          / sum by (namespace, release) (rate(specpool_answers_total{$POOL}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Targets preempt over one request in ten for lack of KV.
      - alert: SpecpoolKvCannotMove
        expr: sum by (namespace, release) (increase(specpool_failed_pulls_total{$POOL}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pulls of KV keep failing, so it is recomputed. Run helm test.
      - alert: SpecpoolDraftsUseless
        expr: >-
          sum by (namespace, release) (rate(specpool_right_guesses_total{$POOL}[10m]))
          / sum by (namespace, release) (rate(specpool_tested_guesses_total{$POOL}[10m])) < 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Under one in five of the draft model's tokens is right.
      - alert: SpecpoolBudgetTooSmall
        expr: max by (namespace, release) (specpool_autoscaler_objectives_met{$POOL}) == 0 unless $ASLEEP
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No split within the autoscaler's budget meets its objectives.
      - alert: SpecpoolAutoscalerHolding
        # It also holds during a rollout, so each new worker starts the hour again.
        expr: >-
          max by (namespace, release) (specpool_autoscaler_holding{$POOL}) == 1 unless $ASLEEP
          unless on (namespace, release)
          (specpool_registered{$POOL, role=~"draft|target"} unless specpool_registered{$POOL} offset 5m)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The operator makes no plans. Its SpeculativeAutoscaler says why.
      - alert: SpecpoolNoOperator
        expr: >-
          (max by (namespace, release) (specpool_autoscaler_leader{$POOL}) == 0 or absent(specpool_autoscaler_leader{$POOL}))
          and on () vector($OPERATORS) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No operator holds the lease, so the pools keep their sizes.
