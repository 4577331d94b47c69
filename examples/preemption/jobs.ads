ClusterId = 1
ProcId = 0
RequestCpus = 1
Requirements = true
Owner = "ben"

ClusterId = 1
ProcId = 1
RequestCpus = 1
Requirements = true
Owner = "ben"
