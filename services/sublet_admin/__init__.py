"""An admin's tools: making a fleet, its members, backups and `sublet doctor`."""
