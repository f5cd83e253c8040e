"""All that a detector in a package of its own builds on. See docs/own-detector.md."""

from dist_ad.config.section import Section
from dist_ad.config.training import Training
from dist_ad.data.order import Draw
from dist_ad.networks.weights import save_weights
from dist_ad.oct.modality import OCT, OctDetector
from dist_ad.oct.predictor import OctPredictor, Reconstructing
from dist_ad.oct.scan import BScan
from dist_ad.oct.settings import OctJob, ReconstructionSettings
from dist_ad.oct.stages import OctTraining, Resample, SquareViews
from dist_ad.pet.modality import PET, PetDetector
from dist_ad.pet.predictor import PetPredictor, Scored
from dist_ad.pet.scan import Scan
from dist_ad.pet.settings import PetJob, PetModelSettings
from dist_ad.pet.space.intensity import to_network, to_suv
from dist_ad.pet.space.volumes import Volumes
from dist_ad.pet.stages import PetTraining, common_space
from dist_ad.pipeline.detector import Detector, ModelSettings
from dist_ad.pipeline.modality import Prediction
from dist_ad.stage import WEIGHTS, Stage, StageContext
from dist_ad.train.stage import TrainingStage
from dist_ad.train.task import LOSS, PICTURE, Batch, Task
