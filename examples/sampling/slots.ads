Name = "node1"
Zone = "east"
Speed = 1
Requirements = true

Name = "node2"
Zone = "east"
Speed = 2
Requirements = true

Name = "node3"
Zone = "east"
Speed = 3
Requirements = true

Name = "node4"
Zone = "east"
Speed = 4
Requirements = true

Name = "node5"
Zone = "west"
Speed = 5
Requirements = true

Name = "node6"
Zone = "west"
Speed = 6
Requirements = true
