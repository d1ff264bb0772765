# The scheduled flow on a work pool, in place of `trimtab schedule`. The worker's machine needs
# Trimtab and the workspace:
#   prefect work-pool create trimtab --type process
#   WORKSPACE=/path/to/it prefect deploy --prefect-file infra/prefect.yaml --all
#   prefect worker start --pool trimtab
name: trimtab

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $WORKSPACE }}"

deployments:
  - name: nightly
    entrypoint: trimtab_flows.schedule.tick
    parameters:
      root: "{{ $WORKSPACE }}"
      from_champion: false
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    work_pool:
      name: trimtab
