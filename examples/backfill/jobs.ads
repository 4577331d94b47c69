ClusterId = 1
ProcId = 0
Owner = "ana"
Requirements = true
RequestCpus = 4

ClusterId = 2
ProcId = 0
Owner = "ana"
Requirements = true
RequestCpus = 1
AllowedExecuteDuration = 12000

ClusterId = 3
ProcId = 0
Owner = "ana"
Requirements = true
RequestCpus = 1
AllowedExecuteDuration = 3600
