image: example.test/app:1
greeting: default
colour: default
