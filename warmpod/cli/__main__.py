from warmpod.cli.main import main

main()
