version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The service's public name is gatrack.v1.Tracker.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
