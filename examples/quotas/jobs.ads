ClusterId = 1
ProcId = 0
RequestCpus = 1
Requirements = true
AccountingGroup = "physics.ana"
ConcurrencyLimits = "solver"

ClusterId = 1
ProcId = 1
RequestCpus = 1
Requirements = true
AccountingGroup = "physics.ana"
ConcurrencyLimits = "solver"

ClusterId = 1
ProcId = 2
RequestCpus = 1
Requirements = true
AccountingGroup = "physics.ana"
ConcurrencyLimits = "solver"

ClusterId = 2
ProcId = 0
RequestCpus = 1
Requirements = true
AccountingGroup = "biology.ben"

ClusterId = 2
ProcId = 1
RequestCpus = 1
Requirements = true
AccountingGroup = "biology.ben"

ClusterId = 2
ProcId = 2
RequestCpus = 1
Requirements = true
AccountingGroup = "biology.ben"

ClusterId = 2
ProcId = 3
RequestCpus = 1
Requirements = true
AccountingGroup = "biology.ben"
