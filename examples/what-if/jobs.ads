ClusterId = 2
ProcId = 0
Owner = "ben"
RequestCpus = 1
Requirements = true

ClusterId = 2
ProcId = 1
Owner = "ben"
RequestCpus = 1
Requirements = true

ClusterId = 2
ProcId = 2
Owner = "ben"
RequestCpus = 1
Requirements = true
