# Helm values for prometheus-adapter. Every router reports every worker, hence the inner max.
rules:
  external:
    - seriesQuery: 'splitfill_worker_waiting{namespace!=""}'
      name: {as: splitfill_queue_depth}
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: >-
        sum(max by (address) (
        splitfill_worker_waiting{<<.LabelMatchers>>} + splitfill_worker_running{<<.LabelMatchers>>}))
