ClusterId = 1
ProcId = 0
Owner = "ana"
Requirements = true
Rank = Speed

ClusterId = 1
ProcId = 1
Owner = "ana"
Requirements = true
Rank = Speed
