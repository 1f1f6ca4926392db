from instarctl.main import main

raise SystemExit(main())
