service { // a
  name = "web\t\u00e9${x("y")}", "port" = 0x50 /* b */
  check { args = ["a", true, -1.5, 010, ] }
  check { notes = <<-EOT
    text
    EOT
  }
  tagged_addresses "lan" { port = 1 }
  tagged_addresses "wan" { port = 2 }
}
