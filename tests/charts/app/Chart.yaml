apiVersion: v2
name: app
description: All that can block a boot, if it is installed before the network.
version: 0.1.0
appVersion: 1.10
