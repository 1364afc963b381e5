bind_addr   = "${node_ip}"
client_addr = "${node_ip}"
log_level   = "info"

disable_update_check = true

acl {
  enabled        = true
  default_policy = "deny"
}
