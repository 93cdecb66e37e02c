from jaxossl.cli import main

main()
