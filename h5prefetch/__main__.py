from h5prefetch.cli.main import main

main()
