from specpool.cli.main import main

raise SystemExit(main())
