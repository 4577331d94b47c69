Name = "ana@pool"
Priority = 500

Name = "ben@pool"
Priority = 800
