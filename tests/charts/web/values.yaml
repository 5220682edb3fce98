greeting: hello
program: httpd
claim: true
image: docker.io/lab/busybox:1
