from sublet_executor.relay.main import main

main()
