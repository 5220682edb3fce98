podCidr: 192.0.2.0/24
mtu: 1500
