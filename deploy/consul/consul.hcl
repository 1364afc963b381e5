# One server, which is also the node's agent. Its first token is in another file.
server             = true
bootstrap_expect   = 1
node_name          = "dev"
datacenter         = "dc1"
primary_datacenter = "dc1"
data_dir           = "/data"
bind_addr          = "127.0.0.1"
client_addr        = "0.0.0.0"

disable_update_check          = true
enable_central_service_config = true

ports {
  grpc     = 8502
  dns      = -1
  serf_wan = -1
}

connect {
  enabled = true
}

performance {
  raft_multiplier = 1
}

acl {
  enabled        = true
  default_policy = "deny"
}
