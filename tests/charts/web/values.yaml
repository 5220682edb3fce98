greeting: hello
program: httpd
claim: true
