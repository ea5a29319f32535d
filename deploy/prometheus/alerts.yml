groups:
  - name: latentserve
    rules:
      - alert: LatentserveDown
        expr: up{job="latentserve"} == 0 or absent(up{job="latentserve"})
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "A replica does not answer, or there is none." }

      - alert: LatentserveFailing
        expr: >
          sum by (instance) (rate(latentserve_http_responses_total{status=~"5.."}[5m]))
          / sum by (instance) (rate(latentserve_http_responses_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Over 1% of responses are server errors. Read the replica's log." }

      - alert: LatentserveQueueFull
        expr: sum by (instance) (rate(latentserve_http_rejections_total{reason=~"queue_full|memory_full"}[5m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The server is full, and refuses requests. Add replicas." }

      - alert: LatentserveSlowFirstToken
        expr: >
          histogram_quantile(0.95, sum by (instance, le) (rate(latentserve_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "One request in twenty waits over 10 s for its first token. Add replicas or cores." }

      - alert: LatentservePreempting
        expr: sum by (instance) (rate(latentserve_num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Sequences keep being preempted. Raise --kv-cache-tokens or, if the pool is not full, --max-num-seqs." }

      - alert: LatentserveKeyRefused
        expr: >
          sum by (key) (rate(latentserve_requests_total{status="429"}[5m]))
          / sum by (key) (rate(latentserve_requests_total[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Most requests of {{ $labels.key }} get a 429. Slow its client, or raise its limits." }
