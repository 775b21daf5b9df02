from sublet_executor.saver.main import main

main()
