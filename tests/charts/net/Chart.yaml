apiVersion: v2
name: net
description: A pod network for one host. It leaves its pods' placement to bootkube's overrides.
version: 0.1.0
