from tests.view.conftest import browser as browser
