"""Maps: functions of each element alone."""
