apiVersion: v1
kind: ConfigMap
metadata:
  name: coredns
  namespace: kube-system
data:
  Corefile: |
    .:53 {
        errors
        health {
            lameduck 5s
        }
        ready
        kubernetes {{{domain}}} in-addr.arpa ip6.arpa {
            pods insecure
            fallthrough in-addr.arpa ip6.arpa
        }
        prometheus :9153
        forward . /etc/resolv.conf
        cache 30
        loop
        reload
        loadbalance
    }
    {{#each stub_domains}}
    {{{domain}}}:53 {
        errors
        prometheus :9153
        forward .{{#each servers}} {{{this}}}{{/each}}
        cache 30
    }
    {{/each}}
