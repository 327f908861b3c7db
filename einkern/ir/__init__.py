"""The tensor IR (what to compute) and the loop IR (how), which share their scalar expressions."""
