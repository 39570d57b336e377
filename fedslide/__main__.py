from fedslide.cli.main import main

main()
