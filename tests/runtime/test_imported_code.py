from tests.helpers import nodes, write_experiment


def test_editing_a_module_that_a_users_function_imports_changes_the_stages_that_call_it(project):
    (project.root / "rules").mkdir()
    (project.root / "mine.py").write_text("import near\n\ndef kind(answer, gold):\n    return near.by(answer, gold)\n")
    (project.root / "near.py").write_text("import json\nimport mine\nfrom rules import limits\n")
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes", "kind": "mine.py:kind"}})

    def scores_key(file, text):
        (project.root / file).write_text(text)
        return next(node.params.keyed() for node in nodes(project) if node.stage.name == "scores")

    first = scores_key("rules/limits.py", "MOST = 1\n")
    assert scores_key("rules/unused.py", "MOST = 2\n") == first
    assert scores_key("rules/limits.py", "MOST = 2\n") != first
