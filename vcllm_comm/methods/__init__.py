"""The methods of synchronizing replicas, which all implement `SyncMethod`."""
