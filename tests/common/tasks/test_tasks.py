import pytest

from fedslide import InputError
from fedslide.common.tasks.task import built_in_tasks, load_task


def test_the_six_built_in_tasks():
    tasks = {name: task for name, task in built_in_tasks().items() if name != "skin"}
    assert sorted(tasks) == ["brca", "cesc", "esca", "nsclc", "rcc", "tgct"]
    prompts = [task.prompts(label) for task in tasks.values() for label in task.classes]
    assert len(prompts) == 13
    assert all(3 <= len(phrasings) <= 5 for phrasings in prompts)
    assert len({phrase for phrasings in prompts for phrase in phrasings}) == sum(map(len, prompts))
    assert load_task("TCGA-TGCT").labels_by_spelling()["mgct"] == "NSGCT"


def test_a_users_task_as_notepad_saves_it(tmp_path):
    text = 'name = "colon"\r\n[classes.MSI]\r\nspellings = ["MSI-H"]\r\n[classes.MSS]\r\nprompts = ["stable"]\r\n'
    (tmp_path / "colon.toml").write_bytes(text.encode("utf-8-sig"))
    task = load_task("colon.toml", tmp_path)
    assert task.labels_by_spelling() == {"msi": "MSI", "msi-h": "MSI", "mss": "MSS"}
    assert (task.prompts("MSI"), task.prompts("MSS")) == (("MSI (colon)",), ("stable",))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('name = "t"\n[classes.A]\nprompt = ["x"]', "classes.A.prompt: unknown key"),
        ('name = "t"\n[classes.A]\n[classes.B]\nspellings = ["a"]', "spelling of both A and B"),
        ('name = "t"', "classes: Field required"),
        ("name = t", "line 1"),
    ],
)
def test_a_faulty_task_file_is_refused_by_name(tmp_path, text, complaint):
    (tmp_path / "task.toml").write_text(text)
    with pytest.raises(InputError, match=complaint) as refusal:
        load_task(str(tmp_path / "task.toml"))
    assert "task.toml" in str(refusal.value)
