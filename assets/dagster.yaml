nux:  # the sign-up dialog
  enabled: false
telemetry:
  enabled: false

# Runs start at once. Stages take turns on the device through a file lock, which a killed run cannot leak.
run_coordinator:
  module: dagster.core.run_coordinator
  class: DefaultRunCoordinator
