# docs/deployment.md says what to do about each. A restart or a failover sets none of them off.
groups:
  - name: gatrack
    rules:
      - alert: GatrackDown
        expr: absent(up{job="gatrack"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations: { summary: No replica answers. }

      - alert: GatrackProxyDown
        expr: up{job="haproxy"} == 0 or haproxy_backend_active_servers{proxy="replicas"} == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: The proxy is down or reaches no replica. }

      - alert: GatrackStoreDown
        expr: gatrack_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: The replica cannot use the store. }

      - alert: GatrackReplicaDown
        expr: up{job="gatrack"} == 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: The replica does not answer. }

      - alert: GatrackRestarting
        expr: >-
          changes(process_start_time_seconds{job="gatrack"}[15m]) >= 3
          or increase(gatrack_worker_restarts_total[15m]) >= 3
        labels: { severity: warning }
        annotations: { summary: The replica or its workers keep restarting. }

      - alert: GatrackSnapshotsLate
        expr: gatrack_unsaved_seconds > 10 and gatrack_store_up == 1
        for: 1m
        labels: { severity: warning }
        annotations: { summary: Snapshots are over 10 s behind. }

      - alert: GatrackSaturated
        expr: avg_over_time(gatrack_load[1m]) > 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: Frames wait for a worker or the device. }

      - alert: GatrackSlow
        expr: >-
          histogram_quantile(0.99, rate(gatrack_stage_seconds_bucket{stage="total"}[2m])) > 0.5
        for: 5m
        labels: { severity: warning }
        annotations: { summary: Over 1% of frames take more than 0.5 s. }

      - alert: GatrackFull
        expr: rate(gatrack_calls_failed_total{code="server_full"}[1m]) > 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: Callers are refused for lack of room. }

      - alert: GatrackInternalErrors
        expr: increase(gatrack_calls_failed_total{code="internal"}[10m]) > 0
        labels: { severity: warning }
        annotations: { summary: A call failed through a fault in the server. }

      - alert: GatrackIncompatibleSessions
        expr: increase(gatrack_calls_failed_total{code="session_incompatible"}[10m]) > 0
        labels: { severity: warning }
        annotations: { summary: A session comes from another model or release. }

      - alert: GatrackBadTokens
        expr: sum(rate(gatrack_calls_failed_total{code="unauthenticated"}[2m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: Calls keep arriving without a valid token. }
