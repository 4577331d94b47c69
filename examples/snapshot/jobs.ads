ClusterId = 1
ProcId = 0
Owner = "ana"
JobPrio = 0
Rank = Memory
Requirements = true

ClusterId = 1
ProcId = 1
Owner = "ana"
JobPrio = 5
Rank = Memory
Requirements = true

ClusterId = 2
ProcId = 0
Owner = "ben"
JobPrio = 0
Rank = Memory
Requirements = true

ClusterId = 2
ProcId = 1
Owner = "ben"
JobPrio = 0
Rank = Memory
Requirements = true
